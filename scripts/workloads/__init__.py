"""Programs built on popular libraries, run under marey. See docs/releasing.md."""

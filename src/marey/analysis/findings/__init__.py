"""The few things most worth fixing, ranked by the time at stake."""

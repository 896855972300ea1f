"""What every layer shares: messages, options, units and the masking of secrets."""

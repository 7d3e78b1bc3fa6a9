"""The only code that knows a device."""

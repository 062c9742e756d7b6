"""`colossal-lite doctor`: whether this machine trains correctly."""

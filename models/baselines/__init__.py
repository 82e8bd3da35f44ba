"""The methods that the paper compares itself with (supplement D.2)."""

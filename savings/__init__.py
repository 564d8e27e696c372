"""What routing saved and lost on recorded traffic, for the page, /v1/usage and `report`."""

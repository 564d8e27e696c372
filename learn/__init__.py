"""Results in, a probe out: fitting, labelling and monitoring. Nothing here prints."""

"""What routing with a probe saves and loses on a table of results, with an interval on every figure."""

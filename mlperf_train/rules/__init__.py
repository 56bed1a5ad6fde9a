"""What MLPerf Training's rules say about each benchmark and its logs."""

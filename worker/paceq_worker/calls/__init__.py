"""What a job's HTTP calls say about the service behind them."""

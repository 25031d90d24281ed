"""What each worker measures about itself, and reports to the API servers."""

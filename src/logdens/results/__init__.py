"""`Fit`, with its diagnostics, summaries, persistence, plots and ArviZ export."""

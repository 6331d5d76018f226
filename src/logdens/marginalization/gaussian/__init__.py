"""The exact integral over effects in which the log-density is quadratic, however they are coupled."""

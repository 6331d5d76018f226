"""Integration rules behind one protocol."""

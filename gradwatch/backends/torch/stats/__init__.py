"""Norms, totals and histograms of tensors, measured on their device."""

"""Feature attribution: the contribution of each input column to each prediction. See docs/explanations.md."""

"""Free text: its n-grams, their TF-IDF weights, and the detection of text columns."""

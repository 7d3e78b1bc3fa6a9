"""Read, recognise the layout, tokenize, cut, schedule and pack. Knows no device."""

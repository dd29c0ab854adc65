"""From sampled tokens to what the caller gets: text, stop rules and beams."""

"""Reports only format what the analyses found."""

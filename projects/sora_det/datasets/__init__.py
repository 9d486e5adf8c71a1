"""Reading data sets as they are shipped, and making training samples from them."""

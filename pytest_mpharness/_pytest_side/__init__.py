"""What joins the core and the toolkit to pytest."""

"""Every option, declared once. A field here is the flag, the recipe key and the library argument."""

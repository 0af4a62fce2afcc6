"""Published runs, and the script that holds `parorch plan` against them."""

"""The update rules, a module for each family. `registry` lists them."""

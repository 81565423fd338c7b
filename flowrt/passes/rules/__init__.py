"""The portable rewrite rules, by family. `pipeline` lists them in order."""

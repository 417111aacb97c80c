"""Stands in for the package, which a GPU machine may lack, where no file is read."""

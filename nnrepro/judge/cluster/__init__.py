"""A judge whose checks run on a Dask cluster."""

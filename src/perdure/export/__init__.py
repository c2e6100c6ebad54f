"""`perdure export`: stored weights in the formats of other programs."""

"""The page that `mmproc preview` writes.

`tracing` runs samples a stage at a time, and `survey` counts over many. `field_roles` and `colours` work out which
values are pictures and boxes. `views`, `pictures` and `charts` make what is shown, and `page` fills the templates.
"""

"""Settings for Sphinx, which scripts/docs runs."""

project = "mmproc"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "mmproc", False
myst_heading_anchors = 4
default_role = "code"  # Docstrings put code in single backticks.
napoleon_custom_sections = [("Params", "params_style")]
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False

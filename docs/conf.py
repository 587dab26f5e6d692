from torchpipe import __version__

project = "torchpipe"
release = __version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
# Wide enough for 120 columns of code.
html_theme_options = {"page_width": "1340px", "body_max_width": "none", "code_font_size": "0.8em"}
html_show_copyright = False

from torchpipe import __version__

project = "torchpipe"
release = __version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme_options = {"page_width": "1100px"}
html_show_copyright = False

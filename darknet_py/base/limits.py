"""Sizes past which input is refused before anything is allocated. docs/files.md lists them."""

TEXT_BYTES = 8_000_000  # a cfg, .data or .names file
LIST_BYTES = 500_000_000  # a list of pictures
WEIGHTS_BYTES = 4_100_000_000  # a .weights or .safetensors file, with room for PARAMETERS
LAYERS = 5_000
COUNT = 1_000_000  # filters, channels, classes, anchors
SIDE = 16_384  # the input's width and height; a window, stride or padding
LAYER_VALUES = 1_000_000_000  # in one layer's output, for one picture
PARAMETERS = 1_000_000_000
TREE_DEPTH = 256  # each level of a WordTree is a step of its own
PICTURE_BYTES = 2_000_000_000
PICTURE_PIXELS = 2**30  # OpenCV's own limit: 32,768 by 32,768
TILES = 20_000  # of one picture; the largest one has 10,000 at 416 pixels
DRAWN_BOXES = 10_000  # on one picture, which they cover long before that
DRAWN_PIXELS = 1_000  # a line's thickness, or the height of a label's text

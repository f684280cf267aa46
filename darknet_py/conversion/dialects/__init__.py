"""`convert --dialect`: models from the PyTorch ports and the forks, translated once into AlexeyAB's terms.

The same cfg means something else in each of them. Translating keeps one meaning for each key in the rest of the
package, and gives files that C Darknet runs too. A dialect is a subclass of `dialect.Dialect` in a module of `known/`.
"""

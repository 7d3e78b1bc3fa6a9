__version__ = "2.23.6484.0+standin"

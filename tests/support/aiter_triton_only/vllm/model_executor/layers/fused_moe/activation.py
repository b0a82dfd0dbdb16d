import enum

MoEActivation = enum.Enum("MoEActivation", ["SWIGLUOAI"])

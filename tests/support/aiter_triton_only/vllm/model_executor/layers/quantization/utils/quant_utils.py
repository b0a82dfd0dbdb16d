kFp8StaticTensorSym = "fp8 with one fixed scale"

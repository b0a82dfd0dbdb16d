kFp8Dynamic128Sym = kFp8Static128BlockSym = "block"
kFp8DynamicTokenSym = kFp8StaticChannelSym = "row"
kFp8StaticTensorSym = "tensor"

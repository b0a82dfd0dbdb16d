"""The accuracy gate, which scores a server and decides whether a lossy change may be kept."""

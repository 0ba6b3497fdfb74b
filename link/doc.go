// Package link carries bytes between nodes over bundles of tagged TCP and QUIC links.
//
// An [Endpoint] keeps one bundle per peer and opens it on first use or with [Endpoint.Open].
// Each peer has its own lock. A bundle offers two services:
//
//   - Messages. [Endpoint.Send] delivers small messages once and in order, on a
//     control link that carries no bulk data and is always encrypted.
//   - Chunks. The sender lends the bytes with [Endpoint.Put], and the receiver lends memory
//     with [Endpoint.Expect], beforehand or when its handler hears that they are arriving.
//     Chunks are striped over the data links by their measured speed, and each lands once.
//     On the way they may be compressed, as [Config.Compress] says.
//
// No method waits for the network. Results come through the [Handler]. Lent memory
// is the caller's again when the Handler reports its chunk, or as soon as
// [Endpoint.Recall] or [Endpoint.Revoke] returns, whatever state the links are in.
//
// Links that break or stall are replaced, and what they held is sent again. A bundle
// fails only when the peer has restarted or has been out of reach for [Config.Grace].
//
// A message is at most 5 MiB, a chunk at most 8 MiB, and a bundle has at most 64 data links each way.
package link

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
// None of that waits for the network. Results come through the [Handler]. Lent memory
// is the caller's again when the Handler reports its chunk, or as soon as
// [Endpoint.Recall] or [Endpoint.Revoke] returns, whatever state the links are in.
//
// # Paths
//
// Who dials a link does not decide which way its chunks go. The best [Kind] of path that works is used:
//
//	Direct   A ──dials──▶ B                an address from SetPeer or DialAddress
//	Reverse  A ◀──dials── B                A has asked for that, over an anchor
//	Relayed  A ──dials──▶ M ◀──dials── B   M passes on bytes that it cannot read
//
// An anchor is a standing connection from a node to a member that cannot dial it. [Endpoint.KeepAnchors] holds up to
// three, or none where everyone can dial everyone, and [Endpoint.SetAnchors] says where a peer's are. [Endpoint.Dial] opens
// a stream outside any bundle, over the same paths. [Endpoint.Reach] says which kind is in use, and why no better one is.
//
// # Failures and limits
//
// Links that break or stall are replaced, and what they held is sent again. A bundle fails when the peer has restarted or has
// been out of reach for [Config.Grace]. One that has never worked fails sooner, with a [NoPathError], if the peer is running and no path exists.
//
// A message is at most 5 MiB, a chunk at most 8 MiB, and a bundle has at most 64 data links each way.
package link

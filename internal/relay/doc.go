// Package relay has the parts of relaying that know nothing of links.
//
// Two nodes that cannot dial each other talk through a circuit: two TCP connections, its legs, that a third member joins.
//
// At the ends, [Directory] ranks the members by how likely they are to reach both, and [Choice] decides, for one peer, whom to
// ask and when, and which relays to use. At the relay, [Circuits] decides whether there is room, and [Forward] moves the bytes.
//
// Only Forward does I/O, and nothing here locks or reads a clock.
package relay

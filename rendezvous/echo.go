package rendezvous

// An echo is a datagram that one named node returns. It tests UDP both ways, and a node that merely shares the address
// does not pass. memberlist's pings cannot serve: they carry news, of which each lost ping would use up a transmission.

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"p2pd/internal/awake"
	"p2pd/internal/wire"
)

// An echo's first byte. That of memberlist's packets is 244.
const (
	echoRequest byte = 1
	echoReply   byte = 2
)

type echo struct {
	nonce   uint64
	node    string
	address netip.AddrPort // to which it was sent
}

func isEcho(packet []byte) bool { return packet[0] == echoRequest || packet[0] == echoReply }

func (e echo) encode(kind byte) wire.Writer {
	return wire.Writer(nil).U8(kind).U64(e.nonce).Text(e.node).Addresses([]netip.AddrPort{e.address})
}

// signature keeps a node from answering strangers. A reply needs none, since it has the nonce.
func (e echo) signature(key []byte, cluster string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(e.encode(echoRequest).Text(cluster))
	return mac.Sum(nil)
}

func (e echo) request(key []byte, cluster string) []byte {
	return e.encode(echoRequest).Bytes(e.signature(key, cluster))
}

// testUDP sends an echo to each of a node's addresses, unless some are out.
func (c *Cluster) testUDP(node string) {
	c.mu.Lock()
	m, known := c.member(node)
	if !known || c.routeTo(m).nonce != 0 {
		c.mu.Unlock()
		return
	}
	nonce, addresses := newNonce(), c.gossipAddresses(m)
	c.routeTo(m).ask(awake.Now(), nonce)
	c.mu.Unlock()

	for _, address := range addresses {
		c.transport.sendUDP(echo{nonce, node, address}.request(c.echoKeys()[0], c.config.Cluster), address)
	}
}

// newNonce never returns 0.
func newNonce() uint64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // it cannot fail
	return binary.LittleEndian.Uint64(random[:]) | 1
}

func (c *Cluster) echoKeys() [][]byte { return *c.signingKeys.Load() }

func (c *Cluster) heardEcho(packet []byte, from netip.AddrPort) {
	r := wire.NewReader(packet)
	kind := r.U8()
	e := echo{nonce: r.U64(), node: r.Text()}
	addresses := r.Addresses()
	if len(addresses) != 1 {
		return
	}
	e.address = addresses[0]

	if kind == echoReply {
		c.heardEchoReply(e)
		return
	}
	signature := r.Bytes()
	signedWith := func(key []byte) bool { return hmac.Equal(signature, e.signature(key, c.config.Cluster)) }
	if e.node == c.config.Node && slices.ContainsFunc(c.echoKeys(), signedWith) {
		c.transport.sendUDP(e.encode(echoReply), from)
	}
}

func (c *Cluster) heardEchoReply(e echo) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.routes.byNode[e.node]
	if r != nil {
		r.answered(e.nonce, e.address)
	}
}

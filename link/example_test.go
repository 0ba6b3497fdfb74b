package link_test

import (
	"crypto/rand"
	"fmt"
	"log"
	"net/netip"

	"p2pd/link"
)

type landings chan link.Key

func (l landings) Landed(_ string, key link.Key)     { l <- key }
func (landings) Message(string, []byte)              {}
func (landings) Sent(string, link.Key)               {}
func (landings) Refused(string, link.Key)            {}
func (landings) Arriving(string, link.Key, int) bool { return false }
func (landings) Down(_ string, cause error)          { log.Print(cause) }

func Example() {
	clusterKey, loopback, landed := make([]byte, 32), netip.MustParseAddr("127.0.0.1"), make(landings, 1)
	rand.Read(clusterKey)
	start := func(name string) *link.Endpoint {
		e, err := link.Listen(link.Config{Node: name, Keys: [][]byte{clusterKey}, Bind: loopback})
		if err != nil {
			log.Fatal(err)
		}
		e.Start(landed)
		return e
	}
	a, b := start("a"), start("b")
	defer a.Close()
	defer b.Close()
	a.SetPeer("b", []netip.AddrPort{netip.AddrPortFrom(loopback, b.Port())})

	key, memory := link.Key{Flow: 1}, make([]byte, 5)
	b.Expect("a", key, memory)
	a.Put("b", link.Chunk{Key: key, Data: []byte("hello")})
	<-landed
	fmt.Println(string(memory))
	// Output: hello
}

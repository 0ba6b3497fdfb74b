package loopback

import (
	"runtime"
	"sync"
	"testing"

	"p2pd/internal/stripe"
)

// recorder reports each call in words.
type recorder struct {
	events   chan string
	arriving func(stripe.Key) bool
}

func (r recorder) Message(_ string, msg []byte)                  { r.events <- string(msg) }
func (r recorder) Arriving(_ string, key stripe.Key, _ int) bool { return r.arriving(key) }
func (r recorder) Landed(string, stripe.Key)                     { r.events <- "landed" }
func (r recorder) Sent(string, stripe.Key)                       { r.events <- "sent" }
func (r recorder) Refused(string, stripe.Key)                    { r.events <- "refused" }

func (r recorder) expect(t *testing.T, events ...string) {
	t.Helper()
	for _, want := range events {
		got := <-r.events
		if got != want {
			t.Fatalf("the handler heard %q, want %q", got, want)
		}
	}
}

func TestHandlerDecidesWhatBecomesOfAnUnexpectedChunk(t *testing.T) {
	lent, refused, unwanted := stripe.Key{Flow: 1}, stripe.Key{Flow: 2}, stripe.Key{Flow: 3}
	memory := make([]byte, 5)
	var b *Bundle
	r := recorder{events: make(chan string, 8), arriving: func(key stripe.Key) bool {
		if key == lent {
			b.Expect("", key, memory)
		}
		return key != unwanted
	}}
	b = Start("a", r)
	defer b.Close()

	b.Send("", []byte("offer"))
	b.Put("", stripe.Chunk{Key: lent, Data: []byte("first")})
	r.expect(t, "offer", "landed", "sent")
	b.Put("", stripe.Chunk{Key: refused, Data: []byte("other")})
	r.expect(t, "refused")
	b.Put("", stripe.Chunk{Key: unwanted, Data: []byte("other")})
	r.expect(t, "sent")
	if string(memory) != "first" {
		t.Fatalf("the memory holds %q", memory)
	}
}

func TestChunksMoveSideBySideAndHoldUpNoMessage(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	var bothBegun sync.WaitGroup
	bothBegun.Add(2)
	resume := make(chan struct{})
	r := recorder{events: make(chan string, 8), arriving: func(stripe.Key) bool {
		bothBegun.Done()
		<-resume
		return false
	}}
	b := Start("a", r)
	defer b.Close()

	b.Put("", stripe.Chunk{Key: stripe.Key{Flow: 1}, Data: []byte("one")})
	b.Put("", stripe.Chunk{Key: stripe.Key{Flow: 2}, Data: []byte("two")})
	bothBegun.Wait()
	b.Send("", []byte("message"))
	r.expect(t, "message")
	close(resume)
	r.expect(t, "sent", "sent")
}

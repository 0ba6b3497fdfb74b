package link

import "testing"

func TestHandlerDecidesWhatBecomesOfAnUnexpectedChunk(t *testing.T) {
	a, b := startPair(t, Config{})
	lent, refused, unwanted := Key{Flow: 1}, Key{Flow: 2}, Key{Flow: 3}
	memory := make([]byte, 5)
	b.arriving = func(key Key, length int) bool {
		if key == lent {
			b.Expect("a", key, memory[:length])
		}
		return key != unwanted
	}

	a.Put("b", Chunk{Key: lent, Data: []byte("first")})
	if next(t, b.landed) != lent || next(t, a.sent) != lent || string(memory) != "first" {
		t.Fatalf("memory that was lent on arrival holds %q", memory)
	}

	a.Put("b", Chunk{Key: unwanted, Data: []byte("never")})
	if next(t, a.sent) != unwanted {
		t.Fatal("the unwanted chunk was not reported as sent")
	}

	a.Put("b", Chunk{Key: refused, Data: []byte("again")})
	if next(t, a.refusals) != refused {
		t.Fatal("the chunk without memory was not reported as refused")
	}
	b.Expect("a", refused, memory)
	a.Put("b", Chunk{Key: refused, Data: []byte("again")})
	if next(t, b.landed) != refused || next(t, a.sent) != refused || string(memory) != "again" {
		t.Fatalf("after the second try, memory holds %q", memory)
	}
}

package peer

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

// cluster joins exchanges by function calls. A node that it lacks hears nothing.
type cluster struct {
	nodes       map[string]*Exchange
	unreachable map[string]error
	backlog     int
}

type port struct {
	*cluster
	from string
}

func (p port) Send(node string, msg []byte) {
	if e := p.nodes[node]; e != nil {
		if err := e.Message(p.from, msg); err != nil {
			panic(err)
		}
	}
}

func (p port) Backlog(string) int            { return p.backlog }
func (p port) Unreachable(node string) error { return p.unreachable[node] }

func newCluster(t *testing.T) (c *cluster, a, b *Exchange) {
	c = &cluster{nodes: map[string]*Exchange{}, unreachable: map[string]error{}}
	for _, name := range []string{"a", "b"} {
		c.nodes[name] = NewExchange(port{c, name})
		t.Cleanup(c.nodes[name].Close)
	}
	return c, c.nodes["a"], c.nodes["b"]
}

var greeting = Topic[string, string]{Name: "greeting", Timeout: time.Minute}

func greet(_ context.Context, asker, question string) (string, error) {
	return question + ", " + asker, nil
}

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func TestEveryNodeAnswersOrIsNamedWithTheCause(t *testing.T) {
	c, a, b := newCluster(t)
	greeting.Serve(a, greet)
	greeting.Serve(b, greet)
	c.unreachable["far"] = errors.New("unreachable: no route")

	answers, failures := greeting.AskAll(t.Context(), a, []string{"a", "b", "b"}, "hello")
	if len(failures) != 0 || len(answers) != 2 || answers["a"] != "hello, a" || answers["b"] != "hello, a" {
		t.Fatal(answers, failures)
	}

	_, failures = greeting.Within(time.Millisecond).AskAll(t.Context(), a, []string{"mute", "far"}, "hello")
	fails(t, failures["mute"], `node "mute": its daemon has not answered within 1ms`)
	fails(t, failures["far"], `node "far": it is unreachable: no route`)
	if Declined(failures["mute"]) || len(a.calls)+len(a.lanes) != 0 {
		t.Fatal("silence was taken for a reply, or left state behind")
	}

	_, err := Topic[string, string]{Name: "greeting", Timeout: time.Hour, FailFast: true}.Ask(t.Context(), a, "far", "")
	fails(t, err, "no route")

	c.backlog = maxBacklog
	_, err = greeting.Ask(t.Context(), a, "b", "")
	fails(t, err, "not keeping up")
}

func TestARefusalKeepsItsCode(t *testing.T) {
	_, a, b := newCluster(t)
	_, err := greeting.Ask(t.Context(), a, "b", "")
	fails(t, err, `does not know the question "greeting"`)

	greeting.Serve(b, func(_ context.Context, _, question string) (string, error) {
		if question == "long" {
			return strings.Repeat("x", maxBody), nil
		}
		return "", proto.Errorf(proto.Limit, "no room")
	})
	_, err = greeting.Ask(t.Context(), a, "b", "")
	coded, ok := errors.AsType[*proto.Error](err)
	if !ok || coded.Code != proto.Limit || !Declined(err) || Cause(err).Error() != "no room" {
		t.Fatal(err)
	}

	_, err = greeting.Ask(t.Context(), a, "b", "long")
	fails(t, err, "its answer is too long")
}

func TestOnlyAnIdempotentQuestionIsRepeatedAfterTheLinksFail(t *testing.T) {
	_, a, b := newCluster(t)
	var heard atomic.Int32
	greeting.Serve(b, func(context.Context, string, string) (string, error) {
		if heard.Add(1) <= 2 {
			a.Down("b", errors.New("it has restarted"))
		}
		return "again", nil
	})

	_, err := greeting.Ask(t.Context(), a, "b", "")
	fails(t, err, `node "b": it has restarted`)

	repeated := greeting
	repeated.Idempotent = true
	answer, err := repeated.Ask(t.Context(), a, "b", "")
	if answer != "again" || err != nil || heard.Load() != 3 {
		t.Fatal(answer, err, heard.Load())
	}
}

func TestQuestionsBeyondTheLimitWaitAndHoldUpNoOtherTopic(t *testing.T) {
	_, a, b := newCluster(t)
	heard, proceed := make(chan struct{}, 2*maxOpenQuestions), make(chan struct{})
	greeting.Serve(b, func(context.Context, string, string) (string, error) {
		heard <- struct{}{}
		<-proceed
		return "", nil
	})
	other := Topic[string, string]{Name: "other", Timeout: time.Minute}
	other.Serve(b, greet)

	var asking sync.WaitGroup
	for range 2 * maxOpenQuestions {
		asking.Go(func() {
			if _, err := greeting.Ask(t.Context(), a, "b", ""); err != nil {
				t.Error(err)
			}
		})
	}
	for range maxOpenQuestions {
		<-heard
	}
	if _, err := other.Ask(t.Context(), a, "b", ""); err != nil || len(heard) != 0 {
		t.Error(err, len(heard))
	}
	close(proceed)
	asking.Wait()
}

func TestABusyNodeDeclinesAndCloseEndsItsHandlers(t *testing.T) {
	_, a, b := newCluster(t)
	var ended atomic.Int32
	greeting.Serve(b, func(ctx context.Context, _, _ string) (string, error) {
		<-ctx.Done()
		ended.Add(1)
		return "", ctx.Err()
	})
	for range maxAnswering {
		greeting.Tell(a, "b", "")
	}
	_, err := greeting.Ask(t.Context(), a, "b", "")
	fails(t, err, "which is the limit")

	b.Close()
	if ended.Load() != maxAnswering {
		t.Fatalf("Close returned after %d handlers", ended.Load())
	}

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := greeting.Ask(cancelled, a, "b", ""); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestABlobArrivesWholeOrNotAtAll(t *testing.T) {
	_, a, b := newCluster(t)
	content := make([]byte, 5*maxBody/4)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	const shrinking = -1
	var pages atomic.Int32
	blob := Blob[int]{Name: "blob"}
	blob.Serve(b, func(_ string, size int) (Content, error) {
		served := pages.Add(1)
		if size == shrinking {
			size = len(content) - int(served)
		}
		return bytes.NewReader(content[:size]), nil
	})
	anySize := func(int64) error { return nil }

	for _, size := range []int{0, 1, pageSize - 1, pageSize, pageSize + 1, len(content)} {
		got, err := blob.Download(t.Context(), a, "b", size, anySize)
		if err != nil || !bytes.Equal(got, content[:size]) {
			t.Fatalf("%d bytes came as %d: %v", size, len(got), err)
		}
	}

	pages.Store(0)
	_, err := blob.Download(t.Context(), a, "b", len(content), func(int64) error { return errors.New("too large") })
	fails(t, err, "too large")
	if pages.Load() != 1 {
		t.Fatalf("%d pages of a refused blob were asked for", pages.Load())
	}

	_, err = blob.Download(t.Context(), a, "b", shrinking, anySize)
	fails(t, err, `node "b": it has not sent the bytes that it announced`)
}

var samples = map[string]message{
	"question": {kind: kindQuestion, id: 1, topic: "clock", offset: 2, body: []byte("{}")},
	"answer":   {kind: kindAnswer, id: 1, size: 2, body: []byte("{}")},
	"refusal":  {kind: kindRefusal, id: 1, code: proto.TimedOut, body: []byte("why")},
}

func TestMessagesAreWrittenAsDocumented(t *testing.T) {
	for name, m := range samples {
		vectors.Check(t, "peer "+name, m.encode())
	}
}

func TestATruncatedMessageIsRefused(t *testing.T) {
	for name, m := range samples {
		encoded := m.encode()
		for length := range encoded {
			if _, err := decode(encoded[:length]); err == nil {
				t.Errorf("%d bytes of a %s were accepted", length, name)
			}
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, m := range samples {
		f.Add(m.encode())
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		m, err := decode(encoded)
		if err == nil && !bytes.HasPrefix(encoded, m.encode()) {
			t.Fatalf("%x is written again as %x", encoded, m.encode())
		}
	})
}

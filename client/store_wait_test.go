package client_test

import (
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// controlBytes returns what all nodes have sent on their control links.
func controlBytes(c *Cluster) (sent int64) {
	for node := range c.Daemons {
		for _, l := range c.AwaitStatus(node, "", func(client.Status) bool { return true }).Links {
			if l.Role == "control" {
				sent += l.SentBytes
			}
		}
	}
	return sent
}

func TestAWaitingFetchSendsNothingAndHearsOfAPublisherThatJoinsLater(t *testing.T) {
	c := Start(t, 3, daemon.Config{})
	first := publish(t, c.Connect(0).Store(""), model(1))
	before := controlBytes(c)
	waited := make(chan int64, 2)
	for node := 1; node < 3; node++ {
		worker := c.Connect(node).Store("")
		go func() {
			got, _ := worker.Fetch(Context(t), "m", client.FetchOptions{NewerThan: first})
			waited <- got.Version
		}()
	}

	// Each fetch asks every node once, and then the acknowledgements follow.
	Await(t, "the first survey", func() bool { return controlBytes(c) > before })
	Await(t, "silence", func() bool {
		before = controlBytes(c)
		time.Sleep(200 * time.Millisecond)
		return controlBytes(c) == before
	})
	time.Sleep(1500 * time.Millisecond)
	if sent := controlBytes(c) - before; sent != 0 {
		t.Fatalf("the nodes sent %d bytes while nothing was published", sent)
	}

	c.Add(func(*daemon.Config) {})
	second := publish(t, c.Connect(3).Store(""), model(2))
	if a, b := <-waited, <-waited; a != second || b != second {
		t.Fatalf("the workers got versions %d and %d, want %d", a, b, second)
	}
}

// Package peer is the one way to ask another node something. A node may also ask itself.
//
// The owner of a question declares its topic, and serves it on the node's [Exchange]:
//
//	var rosterTopic = peer.Topic[uint64, []string]{Name: "roster"}
//
//	rosterTopic.Serve(exchange, func(ctx context.Context, asker string, epoch uint64) ([]string, error) { ... })
//
//	roster, err := rosterTopic.Ask(ctx, exchange, "node-b", epoch)
//	rosters, failures := rosterTopic.Within(time.Second).AskAll(ctx, exchange, nodes, epoch)
//
// Questions and answers are JSON, and travel on the control stream. An answer that may be long is a [Blob], which
// comes a page at a time so that other control messages can pass it.
//
// # Failure
//
// A question ends with its answer, its topic's timeout, the failure of the node's links, or its context. In the last
// case the error is the context's. Otherwise it is an [*Error], which names the node and the cause. A question that has
// failed may still have been heard.
//
// # Limits
//
// A node has at most 256 questions of one topic open with one peer, or 16 pages of one kind of blob. Further ones wait,
// within their timeout. It works on at most 4,096 answers at once, and declines the rest. A question or an answer has at
// most 4 MiB.
//
// # Locks
//
// An exchange has one lock, under which it calls nothing. Each answer has a goroutine of its own, unless its topic is Inline.
package peer

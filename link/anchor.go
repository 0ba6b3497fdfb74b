package link

import (
	"context"
	"errors"
	"slices"
)

type (
	anchors struct{}
	calls   struct{}
)

var errNoAnchor = errors.New("no member can pass a call on to it")

func (*anchors) invite(string)               { /* no anchors are held */ }
func (*anchors) reconsider()                 { /* no anchors are held */ }
func (*anchors) holders() []string           { return nil }
func (*calls) answered(hello) (taker, error) { return nil, errNoAnchor }

func (e *Endpoint) admitAnchor(hello) (taker, error)                    { return nil, errNoAnchor }
func (e *Endpoint) awaitCallBack(context.Context, string) (conn, error) { return nil, errNoAnchor }

// KeepAnchors makes the endpoint hold anchors if members cannot dial it. changed is told to which.
func (e *Endpoint) KeepAnchors(changed func(holders []string)) {}

// SetAnchors says to which members a node holds anchors.
func (e *Endpoint) SetAnchors(name string, holders []string) {
	p := e.lockPeer(name)
	defer p.mu.Unlock()
	p.anchors = slices.Clone(holders)
}

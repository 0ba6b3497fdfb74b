package main

// This is the members as status and top show them: where each is, and how this node reaches it.

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"p2pd/client"
	"p2pd/internal/proto"
)

// memberRows has a column of sites only if there are any.
func memberRows(s client.Status) (rows [][]string) {
	paths := map[string]string{s.Node: "this node"}
	if s.Outside != "" {
		paths[s.Node] = "this node, behind NAT at " + s.Outside
	}
	for _, p := range s.Peers {
		paths[p.Name] = pathText(p)
	}

	for _, m := range s.Members {
		rows = append(rows, []string{m.Name, cmp.Or(m.Location(), "-"), paths[m.Name], strings.Join(m.Addresses, " ")})
	}
	rows = withHeader(rows, "NODE", "SITE", "PATH", "ADDRESSES")
	if !slices.ContainsFunc(s.Members, func(m client.Member) bool { return m.Location() != "" }) {
		rows = withoutColumn(rows, 1)
	}
	return rows
}

func lostRows(members []client.Member) (rows [][]string) {
	for _, m := range members {
		rows = append(rows, []string{m.Name, strings.Join(m.Addresses, " ")})
	}
	return rows
}

var pathWords = map[string]string{
	proto.PathDirect: "direct", proto.PathReverse: "dialled in reverse", proto.PathRelayed: "relayed", proto.PathNone: "no path",
	proto.PathUnknown: "no answer so far",
}

func pathText(p client.PeerStatus) string {
	switch {
	case p.Expected != "":
		return "probably " + pathWords[p.Expected]
	case p.Tunnel != "":
		return "through the tunnel at " + p.Tunnel
	case p.Path == proto.PathRelayed:
		return "relayed by " + strings.Join(p.Relays, ", ")
	}
	return pathWords[p.Path]
}

// carrierText names a link's transport, and its path unless that is direct.
func carrierText(l client.LinkStatus) string {
	switch l.Path {
	case proto.PathReverse:
		return l.Transport + " reverse"
	case proto.PathRelayed:
		return l.Transport + " via " + l.Relay
	}
	return l.Transport
}

func printAdvice(out io.Writer, s client.Status) {
	if len(s.Openings) > 0 || s.SiteAdvice != "" {
		fmt.Fprintln(out, "\nAdvice")
	}
	for _, opening := range s.Openings {
		printProse(out, "  ", opening.Text)
	}
	if s.SiteAdvice != "" {
		printProse(out, "  ", s.SiteAdvice)
	}
}

func relayRows(relay client.RelayStatus) (rows [][]string) {
	for _, pair := range relay.Pairs {
		rows = append(rows, []string{pair.From, pair.To, strconv.Itoa(pair.Connections), bytesText(pair.Bytes)})
	}
	return withHeader(rows, "FROM", "TO", "CONNECTIONS", "BYTES")
}

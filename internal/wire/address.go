package wire

import "net/netip"

// Addresses appends a count and then each address as a byte string: 4 or 16 bytes of IP, and the port.
func (w Writer) Addresses(addresses []netip.AddrPort) Writer {
	w = w.Int(len(addresses))
	for _, address := range addresses {
		encoded, _ := address.MarshalBinary() // it cannot fail
		w = w.Bytes(encoded)
	}
	return w
}

// Addresses reads what Writer.Addresses wrote, leaving out any that is not an address.
func (r *Reader) Addresses() []netip.AddrPort {
	var addresses []netip.AddrPort
	for range r.Count(4) {
		var address netip.AddrPort
		if address.UnmarshalBinary(r.Bytes()) == nil && address.IsValid() {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

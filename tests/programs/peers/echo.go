// An echo server.
package main

import (
	"io"
	"log"
	"net"
	"os"
)

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	for err == nil {
		var connection net.Conn
		if connection, err = listener.Accept(); err == nil {
			go func() {
				defer connection.Close()
				io.Copy(connection, connection)
			}()
		}
	}
	log.Fatal(err)
}

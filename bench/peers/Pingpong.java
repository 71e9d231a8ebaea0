import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;

/** Pingpong server|client PORT: the client prints its round trips in the second second. */
public class Pingpong {
    static final ByteBuffer message = ByteBuffer.allocateDirect(64);

    public static void main(String[] arguments) throws IOException {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
        boolean serving = arguments[0].equals("server");
        SocketChannel channel = serving ? ServerSocketChannel.open().bind(address).accept()
                                        : SocketChannel.open(address);
        channel.setOption(StandardSocketOptions.TCP_NODELAY, true);
        if (serving) {
            while (receive(channel))
                channel.write(message.flip());
        } else {
            tripsInOneSecond(channel);
            System.out.println(tripsInOneSecond(channel));
        }
    }

    static boolean receive(SocketChannel channel) throws IOException {
        for (message.clear(); message.hasRemaining();)
            if (channel.read(message) < 0)
                return false;
        return true;
    }

    static long tripsInOneSecond(SocketChannel channel) throws IOException {
        long trips = 0;
        for (long began = System.nanoTime(); System.nanoTime() - began < 1e9; trips++) {
            channel.write(message.clear());
            if (!receive(channel))
                throw new IOException("the server has gone");
        }
        return trips;
    }
}

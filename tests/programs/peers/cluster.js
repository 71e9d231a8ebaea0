// An echo server of two workers.
const cluster = require("cluster");
const net = require("net");

if (cluster.isPrimary) {
    cluster.fork();
    cluster.fork();
} else {
    net.createServer({noDelay: true}, (socket) => socket.pipe(socket))
        .listen(Number(process.argv[2]), "127.0.0.1");
}

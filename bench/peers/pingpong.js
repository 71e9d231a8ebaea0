// pingpong.js server|client PORT: the client prints its round trips in the second second.
const net = require("node:net");

const address = {host: "127.0.0.1", port: Number(process.argv[3]), noDelay: true};

if (process.argv[2] === "server") {
    net.createServer(address, (socket) => {
        socket.on("data", (data) => socket.write(data)).on("error", () => {});
    }).listen(address);
} else {
    const message = Buffer.alloc(64);
    const socket = net.connect(address, () => socket.write(message));
    let received = 0;

    socket.on("data", (data) => {
        received += data.length;
        if (received % message.length === 0)
            socket.write(message);
    });
    setTimeout(() => {
        const [before, began] = [received, performance.now()];
        setTimeout(() => {
            console.log((received - before) / message.length / (performance.now() - began) * 1000);
            process.exit();
        }, 1000);
    }, 1000);
}
